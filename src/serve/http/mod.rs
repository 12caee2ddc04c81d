//! The HTTP front end. `serve/listen.rs` hands each request to [`router`], and from there it passes:
//!
//! 1. [`middleware::check_origin`], for every route.
//! 2. [`middleware::authenticate_and_buffer`], unless the route is public. It has `body.rs` count the request and its
//!    answer against the memory budget.
//! 3. The handler that the table in `routes.rs` names. For `POST /dispatch` that is [`dispatch::dispatch`], which goes
//!    on to `Server::call` in `serve/server.rs`, and from there to `pipeline::run`.
//!
//! To add a route, write its handler and add it to that table, which also makes the OpenAPI document.

mod body;
mod catalog;
mod dispatch;
mod events;
mod jobs;
mod middleware;
mod monitoring;
mod openapi;
mod response;
mod route;
mod routes;
mod sign_in;
mod state;

pub use routes::router;
