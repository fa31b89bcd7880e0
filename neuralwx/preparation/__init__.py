"""Turns users' files into a store that is fast to train on."""
