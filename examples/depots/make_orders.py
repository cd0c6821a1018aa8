"""Write synthetic orders around real cities: orders.csv, closed.csv with the ids that close, and open.csv."""

import sys

import numpy as np
import pyarrow as pa
from pyarrow.csv import write_csv

# Longitude, latitude and share of the orders: Paris, Lyon, Marseille, Toulouse, Bordeaux, Nantes, Lille, Strasbourg.
CITIES = np.array(
    [
        (2.35, 48.86, 0.35),
        (4.84, 45.76, 0.14),
        (5.37, 43.30, 0.12),
        (1.44, 43.60, 0.09),
        (-0.58, 44.84, 0.08),
        (-1.55, 47.22, 0.08),
        (3.06, 50.63, 0.08),
        (7.75, 48.57, 0.06),
    ]
)

count, rng = int(sys.argv[1]), np.random.default_rng(0)
locations = rng.choice(CITIES[:, :2], count, p=CITIES[:, 2]) + rng.laplace(0, (0.4, 0.27), (count, 2))
lon, lat = locations.round(5).T
orders = pa.table({"order_id": np.arange(count), "lon": lon, "lat": lat})
is_closed = rng.permutation(count) < count // 4

write_csv(orders, "orders.csv")
write_csv(pa.table({"op": ["delete"] * is_closed.sum(), "order_id": np.flatnonzero(is_closed)}), "closed.csv")
write_csv(orders.filter(~is_closed), "open.csv")
