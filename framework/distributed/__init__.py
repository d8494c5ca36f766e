"""The ranks of a job: how they start, find each other and communicate."""
