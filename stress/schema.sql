create table listings (id bigint primary key, user_id integer not null, status text);
create index on listings (user_id, status);

select weir.define_lifecycle('{
  "name": "listing", "table": "listings", "key": "id", "column": "status", "initial": "draft",
  "states": {
    "draft": {},
    "active": {"quotas": [{"max": 3, "scope": ["user_id"]}],
               "ttl": "5 seconds", "expires_via": "close"},
    "featured": {"quotas": [{"max": 20, "scope": ["user_id"]}]}
  },
  "transitions": {
    "publish": {
      "from": ["draft"], "to": "active", "enqueues": ["index_listing"],
      "costs": {"amount": 3, "owner": {"column": "user_id", "prefix": "user:"}}
    },
    "feature": {"from": ["draft"], "to": "featured"},
    "close": {"from": ["active"], "to": "draft", "run_by": "any"}
  }
}');

insert into listings (id, user_id) select n, n % 8 from generate_series(0, 79) as n;

create table runs (job text, key text, lane integer, started_at timestamptz, ended_at timestamptz);
create table acknowledged (kind text, key text);
