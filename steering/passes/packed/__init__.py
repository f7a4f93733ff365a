"""The packed path: the common decoder families on any device, with forward and backward passes written out.

Rows are packed with no padding, a common prefix is read once, and the backward pass runs only for the rows that go on.
The numbers are the model's own, up to rounding. Only the matrix product differs by device.
"""
