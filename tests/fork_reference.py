"""The forks' layers in float64, from their formulas. g is the top's gradient."""

import numpy as np


def length(rows):
    return np.linalg.norm(rows, axis=1, keepdims=True)


def normalize(x, g, divisor, l1=False):
    """`divisor` makes r of a sample's sum of squares, or of absolute values."""
    flat, g = x.reshape(len(x), -1), g.reshape(len(x), -1)
    r = divisor((abs(flat) if l1 else flat**2).sum(1, keepdims=True))
    out = flat / r
    dx = (g - (np.sign(flat) if l1 else out) * (out * g).sum(1, keepdims=True)) / r
    return out.reshape(x.shape), dx.reshape(x.shape)


def label_specific_add(z, y, g, bias):
    out = z.copy()
    for row, label in enumerate(y):
        out[row, label] += bias if z[row, label] > -bias else 0
    return out, g


def cosin_add_m(z, y, g, m):
    out, dz = z.copy(), g.copy()
    for at in enumerate(y):
        if z[at] > np.cos(np.pi - m):
            out[at] = np.cos(np.arccos(z[at]) + m)
            dz[at] *= np.cos(m) + z[at] * np.sin(m) / np.sqrt(1 - z[at] ** 2)
        else:
            out[at] -= m * np.sin(m)
    return out, dz


def sphere_scores(x, y, w, m, lam):
    """The scores, and each row's a and b. The rows of w have length 1."""
    size, rows = length(x)[:, 0], np.arange(len(x))
    scores = x @ w.T
    cos = scores[rows, y] / size
    theta = np.arccos(cos)
    k = np.floor(m * theta / np.pi)
    psi = (-1) ** k * np.cos(m * theta) - 2 * k
    scores[rows, y] = size * (psi + lam * cos) / (1 + lam)
    a = (-1) ** k * m * np.sin(m * theta) / np.sin(theta)
    return scores, a[:, None], ((psi - a * cos) / size)[:, None]


def sphere_gradients(x, y, w, g, a, b, lam):
    target = np.eye(len(w))[y]
    own = (lam * w[y] + (a * w[y] + b * x) / np.hypot(a, b)) / (1 + lam)
    return (g * (1 - target)) @ w + (g * target).sum(1, keepdims=True) * own, g.T @ x


def shared_center_loss(x, y, w, gamma, kind="L2", margin=0, shared=False, eps=1e-5):
    """The loss, the sum of p, dx at loss weight 1, and dgamma."""
    c = gamma[y, None] * w[y]
    if kind == "L2":
        p = np.maximum(0, 1 - margin / length(x - c))
    else:
        cos = (x * c).sum(1, keepdims=True) / length(x) / length(c)
        u = length(x) * (margin * np.sqrt((1 - cos**2) / (1 - margin**2)) - cos)
        p = np.where(cos >= margin, 0, u / (u + length(c)))
    e = p * (x - c)
    along = (x * w[y]).sum(1)
    if shared:
        dgamma = gamma - p[:, 0] @ along / (p.sum() + eps)
    else:
        dgamma = np.zeros_like(gamma)
        for j in set(y):
            dgamma[j] = (gamma[j] - along[y == j]).mean()
    return (e**2).sum() / (2 * len(x)), p.sum(), e / len(x), dgamma


def depthwise(x, w, g, stride, pad):
    """The output, dx and dw, with one kernel for each channel."""
    edge = [(0, 0), (0, 0), (pad, pad), (pad, pad)]
    padded = np.pad(x, edge)
    out, dx, dw = np.zeros_like(g), np.zeros_like(padded), np.zeros_like(w)
    rows, columns = (size * stride for size in g.shape[2:])
    for i, j in np.ndindex(w.shape[2:]):
        at = np.s_[..., i : i + rows : stride, j : j + columns : stride]
        tap = w[:, 0, i, j, None, None]
        out += tap * padded[at]
        dx[at] += tap * g
        dw[:, 0, i, j] = (padded[at] * g).sum((0, 2, 3))
    return out, dx[..., pad : pad + x.shape[2], pad : pad + x.shape[3]], dw
