"""The matmul kernel for 4-bit weights. `backend.py` is the way in."""
