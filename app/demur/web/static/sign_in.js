// Someone has pressed Sign out, so their results and drafts must not stay in the tab.

import { forget } from "./upload/keeping.js";

forget();
delete sessionStorage.reviewDrafts;
