"""Giving a bundle further views and members, each of which costs a pass of a trunk."""
