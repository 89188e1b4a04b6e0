PRAGMA application_id = 1870164850;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE former (
            position INTEGER PRIMARY KEY,
            model TEXT NOT NULL,
            version INTEGER NOT NULL,
            FOREIGN KEY (model, version) REFERENCES versions
        );
INSERT INTO "former" VALUES(1,'café',2);
CREATE TABLE history (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            model TEXT NOT NULL,
            at TEXT NOT NULL,
            action TEXT NOT NULL,
            version INTEGER NOT NULL,
            change TEXT NOT NULL,
            actor TEXT NOT NULL,
            reason TEXT NOT NULL
        );
INSERT INTO "history" VALUES(1,'café','2026-12-28T04:43:25+00:00','publish',1,'Published version 1','ada','why not');
INSERT INTO "history" VALUES(2,'café','2026-12-28T04:43:25+00:00','promote',1,'Version 1 is live','ada','why not');
INSERT INTO "history" VALUES(3,'café','2026-12-28T04:43:25+00:00','publish',2,'Published version 2','ada','why not');
INSERT INTO "history" VALUES(4,'café','2026-12-28T04:43:25+00:00','promote',2,'Version 2 is live, in place of 1','ada','why not');
INSERT INTO "history" VALUES(5,'café','2026-12-28T04:43:25+00:00','retire',1,'Retired version 1; version 2 answers in its place','ada','why not');
INSERT INTO "history" VALUES(6,'café','2026-12-28T04:43:25+00:00','publish',3,'Published version 3','ada','why not');
INSERT INTO "history" VALUES(7,'café','2026-12-28T04:43:25+00:00','promote',3,'Version 3 is live, in place of 2','ada','why not');
INSERT INTO "history" VALUES(8,'café','2026-12-28T04:43:25+00:00','publish',4,'Published version 4','ada','why not');
INSERT INTO "history" VALUES(9,'café','2026-12-28T04:43:25+00:00','canary',4,'Version 4 answers 10% of the requests','ada','why not');
CREATE TABLE rollouts (
            model TEXT PRIMARY KEY,
            version INTEGER NOT NULL,
            mode TEXT NOT NULL CHECK (mode IN ('canary', 'shadow')),
            share REAL NOT NULL,
            policy TEXT NOT NULL,
            step INTEGER NOT NULL REFERENCES history,
            FOREIGN KEY (model, version) REFERENCES versions
        );
INSERT INTO "rollouts" VALUES('café',4,'canary',0.1,'{"steps":[0.4],"manual":true,"min_requests":7,"min_seconds":8,"max_extra_errors":0.02,"max_slowdown":0.3,"max_outcome_drop":0.04,"min_agreement":0.9}',9);
CREATE TABLE versions (
            model TEXT NOT NULL,
            number INTEGER NOT NULL,
            state TEXT NOT NULL CHECK (state IN ('candidate', 'live', 'retired')),
            digest TEXT NOT NULL,
            published TEXT NOT NULL,
            description TEXT NOT NULL,
            successor INTEGER,
            PRIMARY KEY (model, number),
            FOREIGN KEY (model, successor) REFERENCES versions
        );
INSERT INTO "versions" VALUES('café',1,'retired','4a0f5616d46250397c1e6c33b59f1642874e656ea843cc7c08165221253fee51','2026-12-28T04:43:25+00:00','the stored bundle arrays',2);
INSERT INTO "versions" VALUES('café',2,'candidate','5837ec196585a40d8d2cadd02440bd10e5b6b256650490f5fd7b58f584f9a2e6','2026-12-28T04:43:25+00:00','the stored bundle text',NULL);
INSERT INTO "versions" VALUES('café',3,'live','43055c1080c14a83f20237ab09885544934f5d487e3f8137c66965c31ed78a14','2026-12-28T04:43:25+00:00','the stored bundle boxes',NULL);
INSERT INTO "versions" VALUES('café',4,'candidate','4a0f5616d46250397c1e6c33b59f1642874e656ea843cc7c08165221253fee51','2026-12-28T04:43:25+00:00','the stored bundle arrays',NULL);
CREATE UNIQUE INDEX one_live ON versions (model) WHERE state = 'live';
CREATE TRIGGER immutable BEFORE UPDATE OF model, number, digest, published ON versions
            BEGIN SELECT RAISE(ABORT, 'a version is immutable'); END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('history',9);
COMMIT;
