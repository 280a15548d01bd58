"""Readers of export files and spreadsheets."""
