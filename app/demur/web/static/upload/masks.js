// Downloading the masks of many results at once. A card offers its own as a link.

export const hasMask = ({ card }) => card?.includes("<a download=");

// Resolves to a ZIP file of the cards' masks, or to null if the service refuses.
export async function packMasks(cards, root) {
  const files = {};
  for (const { download, href } of cards.map((card) => card.querySelector("a[download]"))) {
    const name = download.replaceAll(/[/\\]/g, "_");
    let free = name;
    for (let copy = 2; free in files; copy += 1) free = name.replace(/\.png$/, ` (${copy}).png`);
    files[free] = href.split(",")[1];
  }
  const response = await fetch(`${root}/masks.zip`, { method: "POST", body: JSON.stringify(files) });
  return response.ok ? response.blob() : null;
}
