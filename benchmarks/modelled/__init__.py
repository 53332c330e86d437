"""Times on a T4 that follow from counted work. Nothing here is measured."""
