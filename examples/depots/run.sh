#!/usr/bin/env bash
# Eight depots for the orders that are open, none with more than its capacity. The orders are synthetic.
# Usage: run.sh [ORDERS] [BROKER]
set -euo pipefail
orders=${1:-500000} broker=${2:-127.0.0.1:9092}
capacity=$((orders / 9))
script_directory=$(cd "$(dirname "$0")" && pwd)
cd "$(mktemp -d "${TMPDIR:-/tmp}/depots-XXXXXX")"
stream=$(basename "$PWD") # a new stream for each run

python "$script_directory/make_orders.py" "$orders"

# In table mode an order closes by its id alone. Columns called lon and lat are measured in km over the globe.
streamproc init "$stream" --sample orders.csv --id order_id --columns lon,lat --mode table -k 8 --broker "$broker"
streamproc worker 2>worker.log &
worker=$!
trap 'kill $worker; wait $worker' EXIT

streamproc produce orders.csv
streamproc produce closed.csv

streamproc query --max-size "$capacity" --json --plot map.png --geojson depots.geojson >depots.json
streamproc assign open.csv --id order_id --clustering depots.json --output assigned.csv

echo "Orders and depot, for a capacity of $capacity:"
tail -n +2 assigned.csv | cut -d, -f2 | sort -n | uniq -c
echo "map.png, depots.geojson and assigned.csv are in $PWD"
