name: shop.refund
version: 1.0.0
description: Refunds a customer, and says what to tell them if that cannot be done.
boundary: A demonstration with five made-up accounts. No money moves.
examples: [give the customer their money back]

input_schema:
  type: object
  required: [user_id, refund_amount]
  additionalProperties: false
  properties:
    user_id: { enum: [funded, short, busy, closed, declined] }
    refund_amount: { type: integer, minimum: 1, maximum: 1000000, description: In cents }
    receipt: { type: boolean, default: false }

deadline: 30s

steps:
  - id: balance
    skill: steps/balance.skill.toml
    input: { user_id: "{{.user_id}}", amount: "{{.refund_amount}}" }
    retry_policy: { max_attempts: 2, delay: 10ms }
    on_success: hold
    on_failure: { temp_failure: later, perm_failure: explain, INSUFFICIENT_BALANCE: suggest }

  - id: hold
    skill: steps/ledger.skill.toml
    input: { entry: hold, account: "{{steps.balance.payload.account}}", amount: "{{.refund_amount}}" }
    undo:
      skill: steps/ledger.skill.toml
      input: { entry: release, account: "{{steps.balance.payload.account}}", amount: "{{.refund_amount}}" }

  - id: pay
    skill: steps/ledger.skill.toml
    input: { entry: pay, account: "{{steps.balance.payload.account}}", amount: "{{.refund_amount}}" }
    timeout: 8000
    on_failure: explain

  - id: receipt
    when: "{{.receipt}}"
    skill: steps/say.skill.toml
    input: { message: "We have refunded {{.refund_amount}} cents." }

  - id: suggest
    skill: steps/say.skill.toml
    input: { message: "Top up {{error.details.missing}} cents, and ask again." }

  - id: later
    skill: steps/say.skill.toml
    input: { message: The bank is busy. Please try again later. }

  - id: explain
    skill: steps/say.skill.toml
    input: { message: "We cannot refund this: {{error.message}}" }

output:
  refunded: "{{.refund_amount}}"
  reference: "{{steps.pay.payload.reference}}"
  receipt: "{{steps.receipt.payload.message?}}"
