create table plans (user_id integer primary key, max_active integer not null);

create table listings (
  id bigint generated always as identity primary key,
  user_id integer not null references plans,
  status text
);

create index on listings (user_id) where status = 'active';

create function max_active(listing listings) returns integer
language sql stable as $$ select max_active from plans where user_id = listing.user_id $$;

select weir.define_lifecycle('{
  "name": "listing", "table": "listings", "key": "id", "column": "status", "initial": "draft",
  "states": {
    "draft": {},
    "active": {
      "quotas": [{"name": "plan", "max": {"function": "max_active"}, "scope": ["user_id"]}]
    }
  },
  "transitions": {
    "publish": {"from": ["draft"], "to": "active"},
    "promote": {
      "from": ["draft"], "to": "active", "enqueues": ["index_listing"],
      "costs": {"amount": 30, "owner": {"column": "user_id", "prefix": "user:"}}
    }
  }
}');

-- The same marketplace without pgweir.
create table usual_listings (like listings including all);
create table usual_wallets (user_id integer primary key, balance bigint not null);

create table imports (
  supplier_id integer not null,
  worker_pid integer not null,
  key_taken_at timestamptz not null,
  started_at timestamptz not null,
  ended_at timestamptz not null
);
