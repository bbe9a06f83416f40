"""Users' files, from bytes to batches.

`rows.py` cuts a file into rows, `records.py` says what a row means, `tokens.py` holds the tokens,
and `dataset.py` joins the three.
"""
