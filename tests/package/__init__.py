"""Tests of the project as a whole: its API, imports, wheel, manual and samples."""
