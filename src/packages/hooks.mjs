// ES modules ignore NODE_PATH. With these hooks, a package that is not found from the importing file is looked for here.

function retry(error, specifier, context, next) {
  if (error?.code !== "ERR_MODULE_NOT_FOUND" || /^[./#]|^\w+:/.test(specifier)) throw error;
  return next(specifier, { ...context, parentURL: import.meta.url });
}

export function resolveSync(specifier, context, next) {
  try {
    return next(specifier, context);
  } catch (error) {
    return retry(error, specifier, context, next);
  }
}

export async function resolve(specifier, context, next) {
  try {
    return await next(specifier, context);
  } catch (error) {
    return retry(error, specifier, context, next);
  }
}
