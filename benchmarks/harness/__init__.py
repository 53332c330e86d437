"""Runs contenders in turns, counts their work, and reports. It knows no case."""
