"""From plans and schedules to machine code, through TVM. No other part imports `tvm`."""
