"""Plays the scenarios in e2e/scenarios against any proxy. docs/testing.md describes their format."""
