"""Requests that outlive their callers: stored, answered with 202, and sent until they arrive.

caller -> acceptance -> committer -> store -> lane -> sending -> the route's engine
"""
