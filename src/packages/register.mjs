// Each Node of a skill with packages loads this first, through NODE_OPTIONS.

import { existsSync } from "node:fs";
import module from "node:module";
import { resolveSync } from "./hooks.mjs";

// Before Node 22.15, hooks need a thread of their own.
if (module.registerHooks) module.registerHooks({ resolve: resolveSync });
else module.register?.("./hooks.mjs", import.meta.url);

if (existsSync(new URL("node_modules/tsx", import.meta.url))) await import("tsx");
