"""The gated delta rule's decode kernel, for linear attention. `backend.py` is the way in."""
