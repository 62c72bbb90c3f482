// Softmax along the middle axis of (outer, length, inner). There are outer * inner lanes.

struct Lane {
  const real* x;
  integer first, inner;
  real peak, total;

  __device__ Lane(const real* values, integer lane, integer length, integer step)
      : x(values), first(lane / step * length * step + lane % step), inner(step) {
    real largest = x[first], sum = 0;
    FOR_MINE(j, length) largest = Max()(x[at(j)], largest);
    peak = across_block(largest, Max());
    FOR_MINE(j, length) sum += exp(x[at(j)] - peak);
    total = block_sum(sum);
  }

  __device__ integer at(integer j) const { return first + j * inner; }
  __device__ real share(integer j) const { return exp(x[at(j)] - peak) / total; }
};

KERNEL forward(const real* x, real* y, integer lanes, integer length, integer inner) {
  FOR_LANES(i, lanes) {
    const Lane lane(x, i, length, inner);
    FOR_MINE(j, length) y[lane.at(j)] = lane.share(j);
  }
}

KERNEL backward(const real* g, const real* x, real* dx, integer lanes, integer length,
                integer inner) {
  FOR_LANES(i, lanes) {
    const Lane lane(x, i, length, inner);
    real dot = 0;
    FOR_MINE(j, length) dot += g[lane.at(j)] * lane.share(j);
    dot = block_sum(dot);
    FOR_MINE(j, length) dx[lane.at(j)] = lane.share(j) * (g[lane.at(j)] - dot);
  }
}
