"""`bide demo`: a purchase approval that outlives its process. Start reading at `purchase.py`."""
