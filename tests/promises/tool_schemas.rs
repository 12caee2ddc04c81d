//! The schemas and names that clients are shown.

use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::{BINARY, Fixture, assert_holds};

/// Skills that echo their input, each with one schema for both sides. All of those accept `{"n": 1}`.
fn awkward_skills() -> Fixture {
    let chain = (0..399).map(|link| {
        (
            format!("{link}"),
            json!({"$ref": format!("#/$defs/{}", link + 1)}),
        )
    });
    let mut chain: Value = chain
        .map(|(name, next)| (name, json!({"items": next})))
        .collect();
    chain["399"] = json!({});
    let deep = (0..45).fold(json!({}), |inner, _| json!({"properties": {"a": inner}}));
    let schemas = json!({
        "draft4": {"$schema": "http://json-schema.org/draft-04/schema#", "id": "http://a.test/4",
            "properties": {"n": {"minimum": 0, "exclusiveMinimum": true}}},
        "draft7": {"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"pair": {"items": [{}, {}]}}},
        "nullable": {"properties": {"n": {"nullable": true}, "any": true, "list": {"type": "array"}}},
        "twin-a": {"$id": "http://a.test/twin", "properties": {"other": {"type": "string"}}},
        "twin-b": {"$id": "http://a.test/twin", "required": ["n"]},
        "either": {"oneOf": [{"required": ["n"]}, {"required": ["name"]}]},
        "odata": {"properties": {"$filter": {"type": "string", "pattern": "(?i)a"}, "n": {}}, "additionalProperties": false},
        "chain": {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": chain},
        "deep": deep,
    });
    let place = Fixture::empty();
    for (id, schema) in schemas.as_object().unwrap() {
        let mut schema = schema.clone();
        schema["type"] = "object".into();
        place.offer(
            id,
            "cat",
            "input.schema = 's.json'\noutput.schema = 's.json'",
        );
        place.write(&format!("skills/{id}/s.json"), schema.to_string());
    }
    place
}

#[test]
fn what_cannot_be_listed_is_told_in_words_and_check_warns_of_what_is_lost() {
    let place = awkward_skills();
    let tools = place.prints(&["catalog", "skills", "--format", "anthropic"]);
    let tools: Vec<Value> = serde_json::from_str(&tools).unwrap();
    let tool = |name| tools.iter().find(|tool| tool["name"] == name).unwrap();
    assert_eq!(
        tool("either")["input_schema"],
        json!({"type": "object", "properties": {}})
    );
    assert_holds(&tool("either")["description"], &["must also meet", "oneOf"]);
    assert_eq!(
        tool("odata")["input_schema"],
        json!({"type": "object", "properties": {"n": {}}, "additionalProperties": true})
    );
    assert_holds(&tool("odata")["description"], &["$filter"]);
    assert_eq!(
        tool("nullable")["input_schema"]["properties"],
        json!({"n": {}, "any": {}, "list": {"type": "array", "items": {}}})
    );

    let check = |id: &str| place.says(&["check", &format!("skills/{id}")], 0);
    assert_holds(
        check("odata"),
        &["warning", "cannot list the fields", "$filter"],
    );
    assert_holds(check("deep"), &["warning", "too deep"]);
    assert!(!check("draft4").contains("warning"));

    let server = place.serve(&["skills"]);
    let both = server.call("either", json!({"n": 1, "name": "a"}), &[]);
    assert_eq!(both.outcome(), (422, "INVALID_INPUT"));
}

#[test]
fn a_file_field_is_listed_in_the_form_that_callers_send() {
    let place = Fixture::empty();
    let fields = "{ path = { type = 'string', description = 'A report.' }, all.type = 'array' }";
    place.offer(
        "a",
        "cat",
        &format!("input.files = ['path', 'all', 'other']\ninput.schema.properties = {fields}"),
    );
    let tools = place.prints(&["catalog", "skills", "--format", "anthropic"]);
    let several = json!({"type": "array", "items": {"type": "object"}});
    assert_eq!(
        tools.parse::<Value>().unwrap()[0]["input_schema"]["properties"],
        json!({"path": {"type": "object", "description": "A report."}, "all": several,
            "other": {"anyOf": [{"type": "object"}, several]}})
    );
}

#[test]
#[ignore = "needs Node and the MCP packages in $CURRENT_NODE"]
fn the_typescript_sdk_lists_and_calls_each_tool_whatever_the_others_schemas() {
    const CLIENT: &str = r#"
        const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
        const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");
        (async () => {
            const client = new Client({ name: "test", version: "1" });
            const server = { command: process.argv[1], args: ["mcp", "skills"], env: process.env };
            await client.connect(new StdioClientTransport(server));
            const answers = [];
            for (const { name, outputSchema } of (await client.listTools()).tools) {
                const answer = await client.callTool({ name, arguments: { n: 1 } });
                answers.push(outputSchema && answer.structuredContent);
            }
            const other = await client.callTool({ name: "twin-a", arguments: {} });
            console.log(JSON.stringify([answers, other.structuredContent]));
            await client.close();
        })();"#;
    let place = awkward_skills();
    let prefix = std::env::var("CURRENT_NODE").unwrap();
    let modules =
        format!("{prefix}/lib/node_modules/@modelcontextprotocol/conformance/node_modules");
    let output = Command::new(format!("{prefix}/bin/node"))
        .args(["-e", CLIENT, BINARY])
        .env("NODE_PATH", modules)
        .env("SANDBOX_HOME", place.path("home"))
        .current_dir(place.path(""))
        .output()
        .unwrap();
    let answers: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(answers, json!([vec![json!({"n": 1}); 9], {}]));
}

#[test]
fn dispatch_takes_each_call_that_a_model_makes_from_the_catalog() {
    let place = Fixture::empty();
    let middling = format!("m.{}", "a".repeat(55));
    let long = format!("l.{}", "a".repeat(70));
    for id in ["a.b", &middling, &long, "c.d", "c__d"] {
        place.offer(id, "cat", "");
    }
    place.offer("list", "cat", "input.schema.type = 'array'");
    place.offer("may.be", "cat", "input.schema.type = ['object', 'null']");
    let tools = place.prints(&["catalog", "skills", "--format", "anthropic"]);
    let tools: Vec<Value> = serde_json::from_str(&tools).unwrap();
    let server = place.serve(&["skills"]);
    let reached = |name: &str| server.call(name, json!({}), &[]).json["skill_id"].take();
    for tool in &tools {
        let name = tool["name"].as_str().unwrap();
        assert!(format!("mcp__sandbox__{name}").len() <= 64);
        // With no description of its own, a tool's is its id. The id `c__d` comes before the name of `c.d`.
        assert_eq!(
            reached(name),
            if name == "c__d" {
                json!(name)
            } else {
                tool["description"].clone()
            }
        );
    }
    let hash = hex::encode(Sha256::digest(&long));
    let released_name = format!("l__{}-X{}", "a".repeat(35), &hash[..24]);
    assert_eq!(reached(&released_name), long);
    assert_eq!(reached(&middling.replace('.', "__")), middling);
    assert_eq!(
        server.call("a__c", json!({}), &[]).outcome(),
        (404, "SKILL_NOT_FOUND")
    );

    let echo = |name, input| server.call(name, input, &[]).json["payload"].take();
    assert_eq!(echo("list", json!({"input": [1]})), json!([1]));
    assert_eq!(echo("list", json!([[1]])), json!([[1]]));
    assert_eq!(echo("may__be", json!({"input": {}})), json!({}));
    for name in ["may.be", "a__b"] {
        assert_eq!(echo(name, json!({"input": {}})), json!({"input": {}}));
    }
}

#[test]
fn the_catalog_has_a_tool_for_each_script_of_an_added_skill() {
    let place = Fixture::empty();
    let long = format!("scripts/{}.sh", "z".repeat(60));
    place.agent_skill(
        "demo",
        "demo",
        &[("scripts/say.sh", "echo said $1"), (&long, "echo long $1")],
    );
    place.says(&["add", "./source"], 0);
    let tools = place.prints(&["catalog", "--format", "anthropic"]);
    let tools: Vec<Value> = serde_json::from_str(&tools).unwrap();
    assert_eq!(tools.len(), 3);
    let server = place.serve(&[]);
    for (tool, said) in tools[1..].iter().zip(["said a\n", "long a\n"]) {
        let answer = server.call(tool["name"].as_str().unwrap(), json!({"args": ["a"]}), &[]);
        assert_eq!(answer.json["payload"]["text"], said, "{answer:?}");
    }
}

#[test]
fn catalog_and_search_take_folders_whose_skills_have_no_grants_yet() {
    let place = Fixture::stock(&[("published", "description = 'Adds numbers.'")]);
    let asks =
        "description = 'Forecasts rain.'\nneeds.hosts = ['a.test:443']\nlimits.timeout = '1h'";
    place.offer("weather", "cat", asks);
    place.write("skills/broken/skill.toml", "id = ");
    let catalog = place.json(&["catalog", "skills/weather"]);
    assert_eq!(
        json!([
            catalog[0]["skill_id"],
            catalog[1]["skill_id"],
            catalog[1]["read_only"],
            catalog[1]["open_world"]
        ]),
        json!(["published", "weather", false, true])
    );
    assert!(!place.says(&["search", "rain"], 0).contains("weather"));
    assert_holds(
        place.says(&["search", "rain", "--folder", "skills"], 0),
        &["weather", "broken/skill.toml is left out"],
    );
    assert_holds(place.says(&["catalog", "./nowhere"], 1), &["nowhere"]);
}

#[test]
fn a_refusal_leads_a_client_to_the_issuer_of_jwts() {
    let place = Fixture::empty();
    let metadata = "/.well-known/oauth-protected-resource";
    assert_eq!(place.serve(&[]).get(metadata, &[]).status, 404);

    let jwt = "[serve.jwt]\njwks = '/keys'\nissuer = 'https://id.test'\naudience = 'a'\nscopes = ['read_only']\n";
    let proxied = "public_url = 'https://skills.test/'";
    for (more, header, origin) in [
        ("", "Accept: */*", "http://localhost"),
        ("", "X-Forwarded-Proto: https", "https://localhost"),
        (proxied, "Accept: */*", "https://skills.test"),
    ] {
        place.write("home/config.toml", format!("{jwt}{more}"));
        let server = place.serve(&[]);
        let headers = ["Authorization: Bearer expired", header];
        for (path, resource) in [("/mcp", "/mcp"), ("/skills", "")] {
            let challenge = format!(
                r#"bearer resource_metadata="{origin}{metadata}{resource}", error="invalid_token""#
            );
            assert_holds(server.get(path, &headers).head, &[" 401 ", &challenge]);
            assert_eq!(
                server.get(&format!("{metadata}{resource}"), &headers).json,
                json!({"resource": format!("{origin}{resource}"), "authorization_servers": ["https://id.test"],
                    "bearer_methods_supported": ["header"], "scopes_supported": ["read_only"]})
            );
        }
    }
}
