"""Trainers and Ray."""
