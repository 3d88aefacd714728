"""The one image reader, shared by training and serving: bytes in, the model's pixels out."""

from demur.images.decoded import ORIENTATIONS, DeepPixels, IntensityRange
from demur.images.folders import is_clutter, may_be_image, walk_images
from demur.images.limits import ImageLimits
from demur.images.masks import IGNORED, decode_mask, encode_mask
from demur.images.placement import Placement, placement_of, second_of
from demur.images.preprocessing import TILE_STEP, Images, Pixels, Preprocessing, cut_tiles
from demur.images.previews import data_url, read_preview
from demur.images.reader import ImageInput, decode, read_for_two, read_pixels
from demur.images.scaling import Resize
