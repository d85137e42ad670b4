"""The baseline service: CatBoost or LightGBM behind one async FastAPI route.

`servers.run_baseline` passes the path of a pickled `(model, features, codes, classes)` and a port.
"""

import math
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import uvicorn
from fastapi import FastAPI, Request, Response

model, features, codes, classes = pickle.loads(Path(sys.argv[1]).read_bytes())
if hasattr(model, "predict_proba"):
    predict_proba, dtype = partial(model.predict_proba, thread_count=1), np.float32
else:
    predict_proba, dtype = partial(model.predict, num_threads=1), np.float64
app = FastAPI()


@app.post("/predict")
async def predict_records(request: Request) -> Response:
    records = orjson.loads(await request.body())["records"]
    rows = [[*map(record.get, features)] for record in records]
    for index, category_codes in codes.items():
        for row in rows:
            row[index] = category_codes.get(row[index], math.nan)
    values = np.array(rows, dtype)
    probabilities = predict_proba(values)
    if probabilities.ndim == 1:
        probabilities = np.column_stack([1 - probabilities, probabilities])
    columns = (
        probabilities.argmax(1).tolist(),
        probabilities.tolist(),
        (~np.isnan(values)).sum(1).tolist(),
    )
    predictions = [
        {
            "label": classes[class_index],
            "memberships": dict(zip(classes, memberships)),  # noqa: B905
            "observed": observed_count,
        }
        for class_index, memberships, observed_count in zip(*columns, strict=True)
    ]
    body = {"model_id": "baseline", "predictions": predictions, "warnings": []}
    return Response(orjson.dumps(body), media_type="application/json")


uvicorn.run(app, port=int(sys.argv[2]), access_log=False, log_level="warning")
