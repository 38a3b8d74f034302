"""Errors, logging, devices and concurrency: what every other package builds on."""
