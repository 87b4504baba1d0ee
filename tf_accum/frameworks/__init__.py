"""Adapters. Only they know a framework's private names."""
