"""Computes only the tokens that matter: no padding, a shared prefix once, and no unread output."""
