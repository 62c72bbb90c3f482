#!/bin/sh
# From a first run to a green CI job. Run it in a copy of this folder: it writes files.
set -eu
PLACE="--place acme:Acme"
OPS="--op-type tanh,maximum,relu,softmax --op-dtype float32 --op-level quick"

# softmax has no kernel, and runs as a composite. tanh and maximum fail.
opharness run $PLACE $OPS -n 0 --op-report first || true

# tanh is evenly imprecise, so tuning admits it. maximum has a bug, which tuning refuses.
opharness tune $PLACE --op-type tanh --seeds 2 --write
opharness tune $PLACE --op-type maximum --seeds 1 --op-level quick || true

# Record the bug, for the cases that show it.
cat >> opharness.toml <<'TOML'

[[known_failure]]
op = "maximum"
place = "acme"
cases = ["*+nan*"]
reason = "the max instruction drops NaN; mended in the next silicon"
TOML

# The CI job: the suite in shards, the vendor's own tests, and one report.
opharness run $PLACE $OPS -n 0 --op-shard 1/2 --op-report shard-1
opharness run $PLACE $OPS -n 0 --op-shard 2/2 --op-report shard-2
pytest op_tests $PLACE --dtype float32 --op-report own
opharness report shard-1 shard-2 own --out report
