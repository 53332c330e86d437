"""Makes the trainers of an unedited script lean. Nothing here imports torch before it does."""
