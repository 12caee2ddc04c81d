//! The OpenAPI document, from the routes and the types of their requests and responses.

use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::route::{ResponseBody, Route};
use crate::result::CallResult;

pub fn document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut requests = settings.clone().for_deserialize().into_generator();
    let mut responses = settings.for_serialize().into_generator();
    let content = |schema| json!({"application/json": {"schema": schema}});
    let mut paths = json!({});
    for route in routes {
        let response = match route.response_body {
            ResponseBody::Json(schema) => content(schema(&mut responses)),
            ResponseBody::Text(media_type) => json!({media_type: {"schema": {"type": "string"}}}),
        };
        let refusal = json!({"description": "A refusal: 400, 401, 403, 404, 409, 413, 422, 429 or 503", "content": content(responses.subschema_for::<CallResult>())});
        let parameters = route.parameters.iter().map(|(location, name, description)| {
            json!({"in": location, "name": name, "description": description, "required": *location == "path", "schema": {"type": "string"}})
        });
        let operation = &mut paths[route.path][route.method];
        *operation = json!({
            "summary": route.summary,
            "parameters": Value::from_iter(parameters),
            "security": if route.is_public { json!([]) } else { json!([{"token": []}]) },
            "responses": {"200": {"description": "The answer", "content": response}, "default": refusal},
        });
        if route.path.starts_with("/jobs") {
            operation["responses"]["202"] = operation["responses"]["200"].clone();
        }
        if let Some(schema) = route.request_body {
            operation["requestBody"] =
                json!({"required": true, "content": content(schema(&mut requests))});
        }
    }
    let schemas = Value::from_iter(
        requests
            .take_definitions(true)
            .into_iter()
            .chain(responses.take_definitions(true)),
    );
    json!({
        "openapi": "3.1.0",
        "info": {"title": "sandbox", "version": env!("CARGO_PKG_VERSION"), "description": "Accept keys and codes that you do not know. MCP is at /mcp."},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    })
}
