"""`meshserve doctor`."""
