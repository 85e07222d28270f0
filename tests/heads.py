"""The heads of docs/losses.md as prototxt, on top of x and y."""


def layer(kind, bottoms, tops, settings="", name=""):
    """A layer named after its first top, by default."""
    wires = [f'bottom: "{name}"' for name in bottoms.split()]
    wires += [f'top: "{name}"' for name in tops.split()]
    name = name or tops.split()[0]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {settings} }}\n'


def pair_head(settings, unit=True, bottom="x", extra=""):
    normalize = layer("Normalize", bottom, "unit_pairs") if unit else ""
    return normalize + layer(
        "PairLoss",
        f"{'unit_pairs' if unit else bottom} y",
        "pairs",
        f"pair_loss_param {{ {settings} }} {extra}",
    )


def classifier_head(loss, classes, sampled=0, bottom="x", extra="", scale=30):
    """`loss` is softmax, cosface or arcface. `extra` goes in each label's layer."""
    text, rows = "", "bias_term: true"
    if loss != "softmax":
        text = layer("Normalize", bottom, "unit", f"normalize_param {{coeff: {scale}}}")
        bottom, rows = "unit", "unit_rows: true"
    text += layer(
        "Classifier",
        f"{bottom} y",
        "scores column classes",
        f"""classifier_param {{ num_output: {classes} sampled_classes: {sampled}
          {rows} }} {extra}""",
    )
    text += layer("Silence", "classes", "", name="quiet")
    if loss != "softmax":
        kind = "COSINE" if loss == "cosface" else "ANGLE"
        settings = f"margin_param {{ type: {kind} scale: {scale} }} {extra}"
        text += layer("Margin", "scores column", "scores", settings, "margin")
    return text + layer("SoftmaxWithLoss", "scores column", "loss", extra)
