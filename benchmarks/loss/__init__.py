"""The loss of a head, alone and inside a trainer."""
