"""Stage 3: validate events and derive signed changes from them."""
