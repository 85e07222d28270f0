"""What `caffe train -solver examples/mnist/solver.prototxt` does, from pycaffe."""

import caffe

solver = caffe.get_solver("examples/mnist/solver.prototxt")
solver.solve()

test = solver.test_nets[0]
accuracy = sum(float(test.forward()["accuracy"]) for _ in range(10)) / 10
print(f"accuracy {accuracy:.1%}")
for digit, (x, y) in enumerate(solver.net.params["center_loss"][0].data):
    print(f"center of {digit}: {x:6.2f} {y:6.2f}")
