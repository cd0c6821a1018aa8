"""Clusterings as plots and map layers."""

from pathlib import Path

# Natural Earth's 1:50m countries, which are in the public domain. deploy/build-countries.py writes the file.
COUNTRIES_PATH = Path(__file__).parent / "countries.geojson.gz"
