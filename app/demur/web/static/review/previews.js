// Fetching a case's image.

export const PREVIEW_SIDE = 2048;
export const FULL_SIDE = 16384;
// An image whose values span less than this share of the model's window is too dim to read in it.
const DIM_SHARE = 0.25;

const span = ([low, high]) => high - low;

// Resolves to the `image`, with its `values` and `window` if it is deep; or to null if it cannot be loaded.
export async function loadPreview(url, side, window) {
  const query = new URLSearchParams({ side, ...(window && { low: window[0], high: window[1] }) });
  const image = Object.assign(new Image(), { alt: "The image to review" });
  try {
    const response = await fetch(`${url}?${query}`);
    if (!response.ok) return null;
    image.src = URL.createObjectURL(await response.blob());
    await image.decode();
    const range = (name) => response.headers.get(name)?.split(",").map(Number);
    return { image, values: range("X-Image-Values"), window: range("X-Image-Window") };
  } catch {
    return null;
  } finally {
    URL.revokeObjectURL(image.src);
  }
}

// The first look at an image. Its `ranges` are null unless it has a window to set.
export async function loadFirst(url) {
  const usual = await loadPreview(url, PREVIEW_SIDE);
  if (!usual?.values || !span(usual.values)) return usual && { image: usual.image, ranges: null };
  const dim = span(usual.values) < DIM_SHARE * span(usual.window);
  const stretched = dim && (await loadPreview(url, PREVIEW_SIDE, usual.values));
  const { image, window } = stretched || usual;
  return { image, chosen: stretched ? window : null, ranges: { values: usual.values, usual: usual.window, window } };
}
