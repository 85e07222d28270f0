"""Building Caffe nets and solvers, and filling them with starting weights."""
