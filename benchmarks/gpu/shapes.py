"""The sizes of some models' trainable tensors."""


def resnet50() -> list[int]:
    def convolution(inputs: int, outputs: int, side: int) -> list[int]:
        """The kernel, and its batch normalisation's scale and offset."""
        return [side * side * inputs * outputs, outputs, outputs]

    sizes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        sizes += convolution(inputs, 4 * width, 1)
        for _ in range(blocks):
            sizes += convolution(inputs, width, 1)
            sizes += convolution(width, width, 3)
            sizes += convolution(width, 4 * width, 1)
            inputs = 4 * width
    return [*sizes, inputs * 1000, 1000]


def bert_base() -> list[int]:
    width, inner = 768, 3072
    norm, square = [width, width], [width * width, width]
    embeddings = [30522 * width, 512 * width, 2 * width, *norm]
    layer = [*square * 4, *norm, width * inner, inner, inner * width, width, *norm]
    return [*embeddings, *layer * 12, *square]


MODELS = {"ResNet-50": resnet50(), "BERT-base": bert_base(), "LoRA": [6144] * 400}
