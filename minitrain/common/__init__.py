"""The plumbing that several folders share. No lesson is in here."""
