"""Databases and other TCP services, whose connections are held but never replayed."""
