// Layer norm over the rows of (rows, columns).

// Two passes, because the mean of squares less the squared mean cancels.
struct Row {
  const real* x;
  real mean, rstd;

  __device__ Row(const real* values, integer columns, real epsilon) : x(values) {
    real sum = 0, squares = 0;
    FOR_MINE(j, columns) sum += x[j];
    mean = block_sum(sum) / columns;
    FOR_MINE(j, columns) squares += (x[j] - mean) * (x[j] - mean);
    rstd = 1 / sqrt(block_sum(squares) / columns + epsilon);
  }

  __device__ real standardised(integer j) const { return (x[j] - mean) * rstd; }
};

KERNEL forward(const real* x, const real* scale, const real* bias, real* y, integer rows,
               integer columns, real epsilon) {
  FOR_LANES(i, rows) {
    const Row row(x + i * columns, columns, epsilon);
    FOR_MINE(j, columns) y[i * columns + j] = row.standardised(j) * scale[j] + bias[j];
  }
}

// It leaves each row's statistics in `mean` and `rstd`, for `parameter_grads`.
KERNEL input_grad(const real* g, const real* x, const real* scale, real* dx, real* mean, real* rstd,
                  integer rows, integer columns, real epsilon) {
  FOR_LANES(i, rows) {
    const Row row(x + i * columns, columns, epsilon);
    const real* upstream = g + i * columns;
    real level = 0, slope = 0;
    FOR_MINE(j, columns) {
      level += upstream[j] * scale[j];
      slope += upstream[j] * scale[j] * row.standardised(j);
    }
    level = block_sum(level) / columns;
    slope = block_sum(slope) / columns;
    FOR_MINE(j, columns) {
      dx[i * columns + j] = (upstream[j] * scale[j] - level - row.standardised(j) * slope) * row.rstd;
    }
    if (threadIdx.x == 0) mean[i] = row.mean, rstd[i] = row.rstd;
  }
}

// Here a lane is a column.
KERNEL parameter_grads(const real* g, const real* x, const real* mean, const real* rstd,
                       real* dscale, real* dbias, integer rows, integer columns) {
  FOR_LANES(j, columns) {
    real moment = 0, sum = 0;
    FOR_MINE(i, rows) {
      moment += g[i * columns + j] * ((x[i * columns + j] - mean[i]) * rstd[i]);
      sum += g[i * columns + j];
    }
    moment = block_sum(moment);
    sum = block_sum(sum);
    if (threadIdx.x == 0) dscale[j] = moment, dbias[j] = sum;
  }
}
