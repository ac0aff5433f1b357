openapi: 3.1.0
info:
  title: retry-proxy deliveries
  version: "1"
  description: >-
    Registers endpoints, takes events for them, and shows what became of each delivery. It is on
    the admin port, and exists only with `deliveries.api_token`. The calls under `/api/endpoints`
    also need `deliveries.endpoints`, and answer 404 without it. An empty query parameter counts
    as absent; an unknown or repeated one gets 400.
security:
  - token: []

paths:
  /api/endpoints:
    get:
      operationId: listEndpoints
      summary: List the endpoints in the order of their ids
      parameters:
        - name: limit
          in: query
          schema: {type: integer, minimum: 1, maximum: 1000, default: 100}
        - $ref: "#/components/parameters/Cursor"
      responses:
        "200":
          description: One page.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/EndpointPage"}
        "400": {$ref: "#/components/responses/BadInput"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NotFound"}
        "503": {$ref: "#/components/responses/Unavailable"}

  /api/endpoints/{id}:
    parameters:
      - $ref: "#/components/parameters/Id"
    put:
      operationId: putEndpoint
      summary: Create or replace an endpoint
      description: >-
        It applies to the events that are still waiting, and enables an endpoint that a 410 has
        disabled.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/EndpointInput"}
      responses:
        "200":
          description: Replaced.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Endpoint"}
        "201":
          description: Created.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/NewEndpoint"}
        "400": {$ref: "#/components/responses/BadInput"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NotFound"}
        "408": {$ref: "#/components/responses/Stalled"}
        "413":
          $ref: "#/components/responses/Problem"
          description: The body is over 16 KiB.
        "503": {$ref: "#/components/responses/Unavailable"}
    get:
      operationId: getEndpoint
      summary: Show an endpoint, without its secrets and header values
      responses:
        "200":
          description: The endpoint.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Endpoint"}
        "400": {$ref: "#/components/responses/BadInput"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NotFound"}
        "503": {$ref: "#/components/responses/Unavailable"}
    delete:
      operationId: deleteEndpoint
      summary: Delete an endpoint
      description: Its waiting events become dead letters with the reason `deleted`.
      responses:
        "204":
          description: Deleted.
        "400": {$ref: "#/components/responses/BadInput"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NotFound"}
        "503": {$ref: "#/components/responses/Unavailable"}

  /api/endpoints/{id}/events:
    parameters:
      - $ref: "#/components/parameters/Id"
    post:
      operationId: postEvent
      summary: Send an event to an endpoint
      description: >-
        The body goes unchanged to the endpoint's URL as a POST, signed by Standard Webhooks. Of
        this call's headers, only `Content-Type`, `Content-Encoding` and `Idempotency-Key` go with
        it.
      parameters:
        - name: Idempotency-Key
          in: header
          description: >-
            A repeat for the same endpoint gets the first event's id and is not sent again, for as
            long as that event is on record.
          schema: {type: string}
      requestBody:
        content:
          "*/*": {}
      responses:
        "202": {$ref: "#/components/responses/Accepted"}
        "400": {$ref: "#/components/responses/BadInput"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NotFound"}
        "408": {$ref: "#/components/responses/Stalled"}
        "409":
          $ref: "#/components/responses/Problem"
          description: The endpoint has answered 410, and is disabled until the next PUT.
        "413":
          $ref: "#/components/responses/Problem"
          description: The body is over 10 MiB.
        "422":
          $ref: "#/components/responses/Problem"
          description: The key was used for another body, `Content-Type` or `Content-Encoding`.
        "503": {$ref: "#/components/responses/Unavailable"}

  /api/deliveries:
    get:
      operationId: listDeliveries
      summary: List deliveries, the newest first, each with its last 10 attempts
      parameters:
        - name: endpoint
          in: query
          schema: {type: string}
        - name: route
          in: query
          schema: {type: string}
        - name: key
          in: query
          description: The `Idempotency-Key` that the caller sent.
          schema: {type: string}
        - name: state
          in: query
          schema: {$ref: "#/components/schemas/State"}
        - name: limit
          in: query
          schema: {type: integer, minimum: 1, maximum: 250, default: 100}
        - $ref: "#/components/parameters/Cursor"
      responses:
        "200":
          description: One page.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/DeliveryPage"}
        "400": {$ref: "#/components/responses/BadInput"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "503": {$ref: "#/components/responses/Unavailable"}

  /api/deliveries/{id}:
    parameters:
      - $ref: "#/components/parameters/Id"
    get:
      operationId: getDelivery
      summary: Show a delivery with its last 1,000 attempts
      responses:
        "200":
          description: The delivery.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Delivery"}
        "400": {$ref: "#/components/responses/BadInput"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NotFound"}
        "503": {$ref: "#/components/responses/Unavailable"}

  /api/deliveries/{id}/resend:
    parameters:
      - $ref: "#/components/parameters/Id"
    post:
      operationId: resendDelivery
      summary: Send a delivery again, under the same id
      description: >-
        It is due at once, and `for` and the backoff start afresh. An endpoint's event can be
        resent in any state.
      responses:
        "202": {$ref: "#/components/responses/Accepted"}
        "400": {$ref: "#/components/responses/BadInput"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409":
          $ref: "#/components/responses/Problem"
          description: >-
            Its endpoint is disabled or deleted, or it is a route's request and was delivered.
        "503": {$ref: "#/components/responses/Unavailable"}

  /api/openapi.json:
    get:
      operationId: describe
      summary: This document
      responses:
        "200":
          description: OpenAPI 3.1.
          content:
            application/json:
              schema: {type: object}
        "401": {$ref: "#/components/responses/Unauthorized"}

components:
  securitySchemes:
    token:
      type: http
      scheme: bearer
      description: The policy's `deliveries.api_token`.

  parameters:
    Id:
      name: id
      in: path
      required: true
      schema: {$ref: "#/components/schemas/Id"}
    Cursor:
      name: cursor
      in: query
      description: The `cursor` of the page before.
      schema: {type: string}

  responses:
    Accepted:
      description: It is in the store.
      content:
        application/json:
          schema:
            type: object
            required: [id]
            additionalProperties: false
            properties:
              id: {$ref: "#/components/schemas/Id"}
    Problem:
      description: The call was refused.
      content: &problem
        application/problem+json:
          schema: {$ref: "#/components/schemas/Problem"}
    BadInput:
      description: An id, a parameter or the body is not valid.
      content: *problem
    Unauthorized:
      description: The token is missing or wrong.
      headers:
        WWW-Authenticate:
          required: true
          schema: {type: string}
      content: *problem
    NotFound:
      description: There is no such endpoint or delivery, or endpoints are off.
      content: *problem
    Stalled:
      description: The body stopped arriving for 30 s.
      content: *problem
    Unavailable:
      description: >-
        The store is away or full, or too many bodies are arriving. Try again. A write may have
        been stored all the same, so give each event an `Idempotency-Key`.
      headers:
        Retry-After:
          required: true
          schema: {type: integer}
      content: *problem

  schemas:
    Id:
      type: string
      pattern: "^[A-Za-z0-9_][A-Za-z0-9_.:@-]{0,199}$"
    State:
      type: string
      enum: [waiting, delivered, dead]
    Secret:
      type: string
      description: "`whsec_` and then the key in base64."
      pattern: "^whsec_[A-Za-z0-9+/]+=*$"
    Cursor:
      type: [string, "null"]
      description: Pass it on for the next page. It is null on the last one.

    EndpointInput:
      type: object
      required: [url]
      additionalProperties: false
      properties:
        url:
          type: string
          description: >-
            http or https, with no login and no fragment. It must lead to a public address, or to
            one in `allow_networks`. A name is judged when it is dialled, after each lookup.
          examples: ["https://example.com/webhooks"]
        secrets:
          type: [array, "null"]
          description: >-
            Each gives a signature, so list the new and the old one during a change. Without it, a
            new endpoint gets a secret made for it, and an existing one keeps those it has.
          minItems: 1
          maxItems: 10
          items: {$ref: "#/components/schemas/Secret"}
        headers:
          type: [object, "null"]
          description: >-
            Sent with each event. A PUT without it removes them. `Host`, framing headers and those
            that are set for each event are refused.
          additionalProperties: {type: string}

    Endpoint:
      type: object
      required: &endpoint_members [id, url, header_names, state, updated_at, disabled_at]
      additionalProperties: false
      properties: &endpoint
        id: {$ref: "#/components/schemas/Id"}
        url: {type: string}
        header_names:
          type: array
          items: {type: string}
        state:
          type: string
          enum: [enabled, disabled]
        updated_at: {type: string, format: date-time}
        disabled_at: {type: [string, "null"], format: date-time}

    NewEndpoint:
      type: object
      required: *endpoint_members
      additionalProperties: false
      properties:
        <<: *endpoint
        secrets:
          type: array
          description: The secret that was made, if the call gave none. It is never shown again.
          minItems: 1
          maxItems: 1
          items: {$ref: "#/components/schemas/Secret"}

    EndpointPage:
      type: object
      required: [endpoints, cursor]
      additionalProperties: false
      properties:
        endpoints:
          type: array
          items: {$ref: "#/components/schemas/Endpoint"}
        cursor: {$ref: "#/components/schemas/Cursor"}

    Delivery:
      type: object
      required: [id, route, endpoint, state, reason, method, path, size, accepted_at,
                 next_attempt_at, finished_at, attempt_count, last_result, attempts]
      additionalProperties: false
      properties:
        id:
          $ref: "#/components/schemas/Id"
          description: The receiver gets it as `webhook-id`.
        route:
          type: string
          description: A route's name, `endpoints` for an event, or `notify` for a notice.
        endpoint: {type: [string, "null"]}
        state: {$ref: "#/components/schemas/State"}
        reason:
          type: [string, "null"]
          description: Why it is dead.
          enum: [refused, expired, damaged, deleted, null]
        method: {type: string}
        path:
          type: string
          description: Of a route's request. An event has none, as it goes to its endpoint's URL.
        size:
          type: integer
          description: Of the body, in bytes.
        accepted_at: {type: string, format: date-time}
        next_attempt_at: {type: [string, "null"], format: date-time}
        finished_at: {type: [string, "null"], format: date-time}
        attempt_count: {type: integer}
        last_result: {type: [string, "null"]}
        attempts:
          type: array
          description: The oldest first.
          items: {$ref: "#/components/schemas/Attempt"}

    Attempt:
      type: object
      required: [number, at, duration, result, answer]
      additionalProperties: false
      properties:
        number: {type: integer, minimum: 1}
        at: {type: string, format: date-time}
        duration:
          type: number
          description: In seconds.
        result:
          type: string
          description: The receiver's status, or an RFC 9209 error type where there was none.
          examples: ["200", connection_refused, destination_ip_prohibited]
        answer:
          type: string
          description: The first 900 bytes of the answer's body, as text.
          maxLength: 1024

    DeliveryPage:
      type: object
      required: [deliveries, cursor]
      additionalProperties: false
      properties:
        deliveries:
          type: array
          items: {$ref: "#/components/schemas/Delivery"}
        cursor: {$ref: "#/components/schemas/Cursor"}

    Problem:
      type: object
      description: RFC 9457.
      required: [title, status, detail]
      additionalProperties: false
      properties:
        title: {type: string}
        status: {type: integer}
        detail: {type: string}
