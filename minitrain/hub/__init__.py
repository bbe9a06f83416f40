"""Models in files, in Hugging Face's formats: reading them in, and writing them out."""
