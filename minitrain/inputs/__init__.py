"""Users' files of records: from a file to its rows, and from a row to what a model can learn."""
