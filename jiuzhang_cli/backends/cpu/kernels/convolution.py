"""3x3 convolutions on the compiled routines."""

from collections.abc import Sequence
from math import prod

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled.arguments import Convolution, Patches
from jiuzhang_cli.backends.cpu.compiled.sizes import (
    CHANNEL_BLOCK,
    PANEL,
    PLACES,
    SKEW,
    TILE_BLOCK,
    ceil_divide,
    even_row_block,
)
from jiuzhang_cli.backends.cpu.kernels.kernel import Kernel, Operands, Regions, Work, are_float32, format_of, has_format
from jiuzhang_cli.backends.cpu.kernels.products import WideProduct
from jiuzhang_cli.backends.cpu.kernels.strassen import StrassenProduct
from jiuzhang_cli.backends.cpu.program import HEAVY, Op
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.engine.scheduler import Launch

# With fewer input channels than this, most of each vector would be empty.
FEWEST_CHANNELS = 8
# Enough rows for a product to reach its full speed.
PIXELS_IN_A_PASS = 512


class Winograd(Kernel):
    """Convolves in passes, each of which transforms some tiles into the workspace and then multiplies them."""

    machines = ("conv2d", "conv2d_add", "upsampled_conv2d")

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self.pictures, self.height, self.width, self.outputs = operands.out.shape
        self.inputs = operands.reads[0].shape[3]
        self.addend = operands.reads[3] if self.machine == "conv2d_add" else None
        self.panels = ceil_divide(self.outputs, PANEL)
        self.tiles = self.pictures * ceil_divide(self.height, 4) * ceil_divide(self.width, 4)
        self.tile_block = even_row_block(self.tiles, TILE_BLOCK)
        blocks_to_busy_the_threads = ceil_divide(2 * operands.threads, self.panels)
        blocks_in_a_pass = min(blocks_to_busy_the_threads, ceil_divide(self.tiles, self.tile_block))
        self.tiles_in_a_pass = blocks_in_a_pass * self.tile_block
        channel_blocks = ceil_divide(self.inputs, CHANNEL_BLOCK)
        patches = Spec((blocks_in_a_pass, channel_blocks, PLACES, self.tile_block * CHANNEL_BLOCK + SKEW))
        self.regions = Regions(patches=patches)

    def accepts(self) -> bool:
        x, weight, bias, *_ = self.operands.reads
        if self.options["stride"] != 1 or self.options["padding"] != (1, 1) or weight.shape[2:] != (3, 3):
            return False
        if self.addend and self.addend.shape not in (self.operands.out.shape, (1, 1, 1, self.outputs)):
            return False
        if self.pictures != x.shape[0] or self.outputs != weight.shape[0]:  # the addend makes the result larger
            return False
        is_readable = has_format(weight) and are_float32(x, bias, self.addend)
        return is_readable and self.inputs >= FEWEST_CHANNELS

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, weight, bias, *addends = reads
        ops = []
        for first_tile in range(0, self.tiles, self.tiles_in_a_pass):
            tiles = min(self.tiles_in_a_pass, self.tiles - first_tile)
            arguments = Convolution(
                format=format_of(weight.spec),
                out=out.address,
                x=x.address,
                weight=weight.address,
                bias=bias.address,
                addend=addends[0].address if addends else 0,
                addend_stride=self.outputs if self.addend == out.spec else 0,
                first_tile=first_tile,
                tiles=tiles,
                tile_block=self.tile_block,
                height=self.height,
                width=self.width,
                inputs=self.inputs,
                outputs=self.outputs,
                doubled=self.machine == "upsampled_conv2d",
                **self.regions.addresses(workspace),
            )
            patch_bytes = 4 * tiles * self.inputs * PLACES
            products = ceil_divide(tiles, self.tile_block) * self.panels
            ops.append(Op(Routine("winograd.transform_input", arguments.format), arguments, tiles, patch_bytes))
            ops.append(Op(Routine("winograd.multiply", arguments.format), arguments, products, HEAVY))
        return ops


class Strided(Kernel):
    """A convolution that halves a picture. Each pass gathers some pixels' patches, and a product kernel takes those."""

    machines = ("conv2d",)

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self.outputs = operands.out.shape[3]
        self.pixels = self.level // self.outputs
        self.patch = prod(operands.reads[1].shape[1:])
        self.pixels_in_a_pass = min(self.pixels, PIXELS_IN_A_PASS)
        sizes = (self.pixels_in_a_pass, self.pixels % self.pixels_in_a_pass)
        self.products = {pixels: self.product_of(pixels) for pixels in sizes if pixels}
        product_bytes = max(product.regions.nbytes for product in self.products.values())
        patches = Spec((self.pixels_in_a_pass, self.patch))
        self.regions = Regions(patches=patches, product=Spec((product_bytes,), "uint8"))

    def product_of(self, pixels: int) -> Kernel:
        _, weight, bias = self.operands.reads
        operands = self.operands._replace(
            step=self.operands.step._replace(machine="linear", attributes=()),
            out=Spec((pixels, self.outputs)),
            reads=(Spec((pixels, self.patch)), weight, bias),
        )
        strassen = StrassenProduct(operands)
        return strassen if strassen.accepts() else WideProduct(operands)

    def accepts(self) -> bool:
        x, weight, _ = self.operands.reads
        is_halving = self.options["stride"] == 2 and weight.shape[2:] == (3, 3)
        return is_halving and are_float32(x) and all(product.accepts() for product in self.products.values())

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        x, weight, bias = reads
        patches = self.regions.buffer(workspace, "patches")
        work: list[Op | Launch] = []
        for first_pixel in range(0, self.pixels, self.pixels_in_a_pass):
            pixels = min(self.pixels_in_a_pass, self.pixels - first_pixel)
            gathering = Patches(
                out=patches.address,
                x=x.address,
                first_pixel=first_pixel,
                height=x.shape[1],
                width=x.shape[2],
                channels=x.shape[3],
                out_height=out.shape[1],
                out_width=out.shape[2],
                padding=self.options["padding"][0],
            )
            work.append(Op(Routine("rowwise.gather_patches"), gathering, pixels, 4 * pixels * self.patch))
            part = out.view(Spec((pixels, self.outputs)), 4 * first_pixel * self.outputs)
            work += self.products[pixels].bind(part, [patches, weight, bias], self.regions.buffer(workspace, "product"))
        return work
