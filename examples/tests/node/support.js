import { existsSync, readFileSync } from "node:fs";
import { delimiter, join } from "node:path";

// The Rust test that runs a file starts its server, and says where it is.
export function setting(name) {
  if (!process.env[name]) throw new Error(`${name} is not set: run these tests with cargo test`);
  return process.env[name];
}

// Imports the sample of docs/clients.md that exports `name`, exactly as a reader would copy it.
export async function sample(name) {
  const page = readFileSync(new URL("../../../docs/clients.md", import.meta.url), "utf8");
  const samples = Array.from(page.matchAll(/^```js\n(.*?)^```$/gms), (match) => match[1]);
  const code = samples.find((code) => code.includes(`export async function ${name}(`));
  return (await import(`data:text/javascript,${encodeURIComponent(code)}`))[name];
}

export async function launchChromium() {
  // The headless shell takes less than half the processor time of the whole browser.
  const names = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"];
  const directories = process.env.PATH.split(delimiter);
  const paths = names.flatMap((name) => directories.map((directory) => join(directory, name)));
  const executablePath = process.env.CHROMIUM ?? paths.find(existsSync);
  if (!executablePath) throw new Error("install chromium, or set CHROMIUM to a browser's path");
  const { chromium } = await import("playwright-core");
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}
