"""Adapters. Only they know a framework's private names.

The modules here serve either Keras: a function asks the adapter of its first argument. Code that
serves only one of the two imports that adapter itself.
"""
