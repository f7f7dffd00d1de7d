"""Wrappers that adapt LiveKit plugins to the provider protocols."""
